"""The text side of calibration: choosing passages, and reporting trials."""
