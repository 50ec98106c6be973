"""Helpers that know nothing about classes, graphs or images."""
