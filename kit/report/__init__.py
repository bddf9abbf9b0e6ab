"""The live view and the HTML report."""
