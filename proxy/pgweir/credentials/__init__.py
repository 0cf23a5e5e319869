"""Where users' secrets come from: the settings, files, commands, auth_query and password pass-through."""
