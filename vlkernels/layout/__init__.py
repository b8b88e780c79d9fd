"""Masks, prefix trees and partitions: integers only, computed on the CPU."""
