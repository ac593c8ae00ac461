"""Parsing CSV files and workbooks, detecting the roles of their columns, and joining their rows to images."""
