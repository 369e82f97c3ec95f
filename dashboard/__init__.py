"""This is the Streamlit app. It reads through the tuner, and never imports torch."""
