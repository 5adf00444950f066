"""Reads rows of text from files as people save them, in bounded memory.

source -> lines -> table or json_lines -> reader; parquet reads the source itself.
"""
