"""Commands that work on any training script and on the run folders that it writes."""
