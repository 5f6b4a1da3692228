"""The mission model: its input schema (`schema`), its compiler (`lowering`) and its compiled form (this package)."""
