"""Methods for node classification."""
