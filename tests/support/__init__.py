"""What the tests share: tiny models, scripted tasks, servers and the rehearsal."""
