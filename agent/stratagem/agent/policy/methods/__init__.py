"""The solution methods of `solve`. Each module has one subclass of `SavedPolicy`."""
