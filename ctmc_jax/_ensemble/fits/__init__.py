"""Learns an ensemble's weights, temperatures, bias and stack from labelled rows."""
