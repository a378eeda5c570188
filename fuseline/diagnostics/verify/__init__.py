"""`verify=True`: each kernel's results are compared with those of the ATen ops that it stands for."""
