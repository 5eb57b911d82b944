"""The load tester: plays a plan against an OpenAI endpoint, and keeps a record of what happened."""
