"""`callbridge dial --list`: calls to the people in a spreadsheet."""
