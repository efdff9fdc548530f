configMapGenerator:
  - name: generated
    literals: [key=one]
