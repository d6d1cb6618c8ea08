"""Files made from a run: exported policies, demonstrations, GIFs and reports."""
