"""Pretrained transformers: their files, their tokenizers and their forward passes."""
