"""The Alembic migrations of the store's schema. A released migration never changes."""
