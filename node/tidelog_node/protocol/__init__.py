"""What commands and front ends share: replies, errors, arguments, entry IDs and globs."""
