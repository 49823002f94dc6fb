"""Pictures of records. Imported only when one is drawn."""
