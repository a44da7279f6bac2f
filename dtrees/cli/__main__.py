from dtrees.cli.main import main

# The guard is required: the worker processes of --workers import this module again.
if __name__ == "__main__":
    main()
