"""Item cold start: predicting an item's factors and neighbours from its catalogue attributes."""
