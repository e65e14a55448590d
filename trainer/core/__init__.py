"""Small mechanisms that every other package uses: keys, mergeable states, trees and microbatches."""
