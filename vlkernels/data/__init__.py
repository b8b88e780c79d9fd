"""Everything between a user's file and a prompt: videos, chats and dataset rows."""
