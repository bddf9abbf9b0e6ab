"""The Learners. Every private name of TRL's, Unsloth's or transformers' trainers that the kit uses is here."""
