"""From run and evaluation folders to one HTML page."""
