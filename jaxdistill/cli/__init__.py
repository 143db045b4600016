"""Argument parsing and error handling for the commands."""
