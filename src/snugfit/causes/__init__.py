"""From an Incident to a Diagnosis: who holds the heap, the cause, and the priced fixes."""
