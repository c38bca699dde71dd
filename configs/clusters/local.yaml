scheduler: local
