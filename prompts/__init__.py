"""Templates: from a task's fields to text and questions."""
