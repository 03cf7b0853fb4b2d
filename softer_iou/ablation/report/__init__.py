"""What an ablation found, as data, tables and a page."""
