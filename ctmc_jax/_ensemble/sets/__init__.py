"""Columns that stand for several classes. Start at `sharing.py`."""
