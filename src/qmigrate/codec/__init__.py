"""Pure conversion of rows into documents, and back."""
