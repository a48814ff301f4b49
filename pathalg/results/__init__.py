"""Results as plain data that prints, displays and saves itself. No torch here."""
