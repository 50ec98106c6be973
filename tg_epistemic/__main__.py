from tg_epistemic.cli import main

main(prog_name="tg-epistemic")
