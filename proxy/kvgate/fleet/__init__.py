"""What requests share: the replicas, their models and tokenizers, and the door to admission."""
