"""What a reply must look like, in the forms that engines take."""
