"""Studies on the engines that people already run, through their own files and APIs. No torch."""
