"""`audit`: find near-duplicate images, and outliers among the images, masks and labels of one or more stores."""
