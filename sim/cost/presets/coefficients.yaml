h100: {fitted_to: prototype, coefficients: {}}
