"""Using a run on new images: `Predictor`, `IoUNet`, files and video, pictures, and export."""
