"""Parsing the files of annotation tools, and attaching their shapes to images."""
