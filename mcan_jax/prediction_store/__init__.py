"""The prediction directory: a SQLite database of records, their mask files, and CSV and COCO exports."""
