"""transformers' own command, able to open packed folders.

Its server loads a model in a new process, which imports this module again, and so bitlinear.
"""

if __name__ == "__main__":
    from transformers.cli.transformers import main

    main()
