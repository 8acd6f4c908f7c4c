"""Where problems come from, how they are asked, and who grades them."""
