"""Scores, compares and explains what the rules give."""
