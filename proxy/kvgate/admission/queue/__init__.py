"""Who is next: the waiting requests of one model, and what each tenant is owed."""
