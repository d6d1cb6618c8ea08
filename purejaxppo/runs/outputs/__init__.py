"""Files made from a run: exports, reports, pictures and demonstrations."""
