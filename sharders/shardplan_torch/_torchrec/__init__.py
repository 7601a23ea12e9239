"""TorchRec's side: finding and describing its collections, and plans to and from it."""
