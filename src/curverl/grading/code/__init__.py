"""The `code` grader. Tests run in one process (`judge`), and call the program in another (`program`)."""
