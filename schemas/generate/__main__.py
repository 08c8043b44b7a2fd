from schemas.generate import OUTPUT_DIRECTORY, generate_schemas

for name, text in generate_schemas().items():
    (OUTPUT_DIRECTORY / name).write_text(text)
