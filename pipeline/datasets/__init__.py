"""Reading a source (a public dataset, a directory or a CSV image list) into a listing of images and masks."""
