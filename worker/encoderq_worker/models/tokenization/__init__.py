"""Turns texts into token ids, as transformers would for the same folder."""
