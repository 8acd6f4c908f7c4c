"""What is stored in a run or evaluation folder, and its versions."""
